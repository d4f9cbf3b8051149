#!/bin/sh
# Prints the CUDA compiler to use: $CUDACXX, or the first on PATH if detect_cuda.sh has nothing
# against it, or else the best of those that are installed. A distribution's own is often too old.
set -eu

if [ -n "${CUDACXX:-}" ]; then
  echo "$CUDACXX"
  exit 0
fi

detect="$(dirname "$0")/detect_cuda.sh"
is_flawless() { complaints=$(sh "$detect" "$1" 2>&1 >/dev/null) && [ -z "$complaints" ]; }
will_do() { sh "$detect" "$1" >/dev/null 2>&1; }

usual=${CUDA_TOOLKITS:-/usr/local}
first=$(command -v nvcc || echo "$usual/cuda/bin/nvcc")
if [ -x "$first" ] && is_flawless "$first"; then
  echo "$first"
  exit 0
fi

newest_first=$(
  {
    echo "$PATH" | tr : '\n'
    printf '%s/bin\n' "${CUDA_HOME:-$usual/cuda}" "$usual"/cuda*
  } | while read -r folder; do
    "$folder/nvcc" --version 2>/dev/null | sed -n 's/.*release \([0-9.]*\).*/\1/p' |
      while read -r release; do echo "$release $folder/nvcc"; done
  done | sort -srV -k1,1 | cut -d ' ' -f 2-
)
{
  for test in is_flawless will_do true; do
    echo "$newest_first" | while read -r nvcc; do
      if [ -n "$nvcc" ] && $test "$nvcc" </dev/null; then echo "$nvcc"; fi
    done
  done
  echo "$first"
} | sed -n 1p
