#!/bin/sh
# Usage: make_wheel.sh SCRATCH OUT
# Builds a manylinux wheel for this Python and for $CUDA_ARCHITECTURES. It goes to OUT only if it is
# small enough, and runs in a fresh environment that has no compiler.
set -eu
scratch=$(realpath -m "$1")
out=$2
limit=100000000  # bytes; PyPI takes no larger file

rm -rf "$scratch"
python3 -m venv "$scratch/tools"
export PIP_DISABLE_PIP_VERSION_CHECK=1
"$scratch/tools/bin/pip" install -q -r cmake/wheel_requirements.txt
HIP_ARCHITECTURES='' "$scratch/tools/bin/pip" wheel . --no-deps --wheel-dir "$scratch/built"

# The tag is that of the oldest glibc that the wheel can run on. cuBLASLt has a wheel of its own.
PATH="$scratch/tools/bin:$PATH" auditwheel repair --exclude 'libcublasLt.so.*' \
  --wheel-dir "$scratch/tagged" "$scratch"/built/*.whl
set -- "$scratch"/tagged/*.whl
size=$(stat -c %s "$1")
if [ "$size" -ge $limit ]; then
  echo "The wheel has $size bytes, and the limit is $limit. Shorten WHEEL_ARCHITECTURES." >&2
  exit 1
fi

python3 -m venv "$scratch/fresh"
"$scratch/fresh/bin/pip" install -q --no-index "$1"
env -i PATH="$scratch/fresh/bin" "$scratch/fresh/bin/python" tests/packaging/check_install.py
mkdir -p "$out"
cp -v "$1" "$out"
