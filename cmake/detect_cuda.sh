#!/bin/sh
# Usage: detect_cuda.sh NVCC
# Prints NYBBLE_CUDA_ARCHITECTURES for the GPUs in this machine: nothing for a CPU-only build.
set -eu

capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
  sed -n 's/^\([0-9][0-9]*\)\.\([0-9]\) *$/\1\2/p' | sort -n)
toolkit=$("$1" --version 2>/dev/null | sed -n 's/.*release \([0-9]*\)\.\([0-9]\).*/\1\2/p')

for capability in $capabilities; do
  case $capability in
    90) target=90a needs=128 ;;
    12?) target=120f needs=129 ;;
    103) target=103 needs=129 ;;
    110) target=110 needs=130 ;;
    *) target=$capability needs=128 ;;
  esac
  if [ "$capability" -lt 80 ]; then
    echo "Not building for the sm_$capability GPU: Nybble needs Ampere or newer." >&2
  elif [ "${toolkit:-0}" -lt $needs ]; then
    echo "Not building for the sm_$capability GPU: it needs nvcc ${needs%?}.${needs#??} or newer." \
      "Install the CUDA toolkit, or set NVCC to its nvcc." >&2
  else
    echo "$target"
  fi
done | uniq | paste -sd ';' -
