#!/usr/bin/env bash
# Gives CubeCL the LLVM that its cuda, rocm and cpu runtimes link, from Debian's packages.
#
# CubeCL's build script fetches LLVM 23 from GitHub unless its folder is marked as installed. LLVM 22
# has every function that CubeCL calls. Remove the folder to use the download again.
set -euo pipefail
source "$(dirname "$0")/common.sh"

debian=/usr/lib/llvm-22
apt_install llvm-22-dev liblld-22-dev libpolly-22-dev libz3-dev libzstd-dev libxml2-dev zlib1g-dev

rm -rf "$LLVM_FOLDER"
mkdir -p "$LLVM_FOLDER/bin"
cp --recursive --dereference "$debian/include" "$LLVM_FOLDER"

# These lists decide which code generators each binary links. Only hosts and GPUs are needed.
for list in "$LLVM_FOLDER"/include/llvm/Config/{Targets,AsmPrinters,AsmParsers,Disassemblers}.def; do
  awk '!/^LLVM_[A-Z_]+\(/ || /\((X86|AArch64|NVPTX|AMDGPU)\)/' "$list" >"$list.new"
  mv "$list.new" "$list"
done

# The build script needs the trimmed headers, and cannot read a library that is given as a path.
cat >"$LLVM_FOLDER/bin/llvm-config" <<SCRIPT
#!/bin/sh
$debian/bin/llvm-config "\$@" | sed -E 's|$debian/include|$LLVM_FOLDER/include|; s|/[^ ]*/libz3[.]so|-lz3|'
SCRIPT
chmod +x "$LLVM_FOLDER/bin/llvm-config"
touch "$LLVM_FOLDER/.tracel-llvm-installed"
