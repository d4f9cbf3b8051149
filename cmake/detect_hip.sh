#!/bin/sh
# Prints NYBBLE_HIP_ARCHITECTURES for the AMD GPUs that the driver lists: nothing if none will do.
set -eu

# A version is decimal: major * 10000 + minor * 100 + stepping. A CPU's is 0.
versions=$(cat "${KFD_NODES:-/sys/class/kfd/kfd/topology/nodes}"/*/properties 2>/dev/null |
  sed -n 's/^gfx_target_version \([1-9][0-9]*\)$/\1/p' | sort -nu)

for version in $versions; do
  target=$(printf 'gfx%d%x%x' $((version / 10000)) $((version / 100 % 100)) $((version % 100)))
  case $target in
    gfx90a | gfx942 | gfx950) echo "$target" ;;
    *) echo "Not building for the $target GPU: Nybble needs gfx90a, gfx942 or gfx950." >&2 ;;
  esac
done | paste -sd ';' -
