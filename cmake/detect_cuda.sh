#!/bin/sh
# Usage: detect_cuda.sh NVCC
# Prints NYBBLE_CUDA_ARCHITECTURES for the NVIDIA GPUs in this machine, and says why it leaves one
# out. Fails if there are some and it leaves all out.
set -eu
PATH=$PATH:/usr/lib/wsl/lib

listing=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>&1) || true
capabilities=$(echo "$listing" | sed -n 's/^\([0-9][0-9]*\)\.\([0-9]\) *$/\1\2/p' | sort -nu)

if [ -z "$capabilities" ]; then
  case $listing in
    *mismatch* | *compute_cap* | *[Pp]ermission* | *"Unknown Error"*)
      echo "The NVIDIA driver is too old or does not work. nvidia-smi says: $listing" >&2
      exit 1
      ;;
  esac
  # A container sees its host's GPUs whether or not it was given them, so this is no failure.
  for device in "${PCI_DEVICES:-/sys/bus/pci/devices}"/*; do
    case $(cat "$device/vendor" "$device/class" 2>/dev/null | tr -d '\n') in
      0x10de0x03*)
        echo "Not building for the NVIDIA GPU: nvidia-smi does not list it. Install its driver," \
          "give it to this container, or name it with CUDA_ARCHITECTURES." >&2
        break
        ;;
    esac
  done
  exit 0
fi

version=$("${1:-nvcc}" --version 2>/dev/null) || true
toolkit=$(echo "$version" | sed -n 's/.*release \([0-9]*\)\.\([0-9]\).*/\1\2/p')
toolkit=${toolkit:-0}
build=$(echo "$version" | sed -n 's/.*release .*, V\([0-9.]*\).*/\1/p')

# A driver runs every toolkit of its own major version.
driver=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA [A-Z ]*Version *: *\([0-9][0-9.]*\).*/\1/p')
if [ -n "$driver" ] && [ "${driver%%.*}" -lt $((toolkit / 10)) ]; then
  echo "The NVIDIA driver runs CUDA $driver at most, and nvcc is ${toolkit%?}.${toolkit#??}." \
    "Update the driver, or set NVCC to the nvcc of a toolkit that it runs, 12.8 or newer." >&2
  exit 1
fi

targets=$(for capability in $capabilities; do
  case $capability in
    90) target=90a needs=128 ;;
    120) target=120f needs=128 ;;
    12?) target=120f needs=129 ;;
    103) target=103 needs=129 ;;
    110) target=110 needs=130 ;;
    *) target=$capability needs=128 ;;
  esac
  # Targets for a whole family came with 12.9.
  if [ $target = 120f ] && [ "$toolkit" -lt 129 ]; then target=120a; fi
  if [ "$capability" -lt 80 ]; then
    echo "Not building for the sm_$capability GPU: Nybble needs Ampere or newer." >&2
  elif [ "$toolkit" -lt $needs ]; then
    echo "Not building for the sm_$capability GPU: it needs nvcc ${needs%?}.${needs#??} or newer." \
      "Install the CUDA toolkit, or set NVCC to its nvcc." >&2
  else
    echo "$target"
  fi
done | uniq | paste -sd ';' -)

# CUDA 13.2.0 and 13.2.1 drop byte masks. NVIDIA's notes on 13.1.1 fix silent corruption by 13.0.
case $targets:$build in
  *120?:13.2.51 | *120?:13.2.78) fixed=13.2.2 ;;
  *120?:13.0.*) fixed=13.1.1 ;;
  *) fixed= ;;
esac
if [ -n "$fixed" ]; then
  echo "nvcc $build is known to miscompile other programs for sm_120, which CUDA $fixed mends." \
    "Use that toolkit, or run nybble selftest after the build." >&2
fi

echo "$targets"
[ -n "$targets" ]
