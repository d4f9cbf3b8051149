# An image of the wheel that `make wheel` has left in dist/, built with Python 3.12 or later.
FROM python:3.12-slim-bookworm

RUN apt-get update && apt-get install -y --no-install-recommends libcurl4 libedit2 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=source=dist,target=/dist \
    pip install --no-cache-dir "$(ls /dist/nybble-*-abi3-*.whl)[cuda]"

# NVIDIA's container runtime brings the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["nybble"]
