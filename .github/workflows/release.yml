# A tag such as v0.2.0 makes a draft release with the wheels and the image.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12"] # The last one's wheel also serves later versions.
    runs-on: ubuntu-24.04
    # The oldest system that has g++ 12, since the wheel needs a glibc as new as its builder's.
    container: nvidia/cuda:13.0.1-devel-ubuntu22.04
    env:
      CXX: g++-12
      CUDAHOSTCXX: g++-12
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends g++-12 git make
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl

  release:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Build the image, and check it and its version
        run: |
          docker build --tag "nybble:$GITHUB_REF_NAME" .
          test "$(docker run --rm "nybble:$GITHUB_REF_NAME" --version)" = "nybble ${GITHUB_REF_NAME#v}"
          docker run --rm --volume "$PWD/tests:/tests:ro" --entrypoint python \
            "nybble:$GITHUB_REF_NAME" /tests/packaging/check_install.py
          docker save --output dist/nybble-image.tar "nybble:$GITHUB_REF_NAME"
          gzip dist/nybble-image.tar
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file CHANGELOG.md dist/*
        env:
          GH_TOKEN: ${{ github.token }}
