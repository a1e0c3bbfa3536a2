#!/bin/sh
# Installs into /opt/deformserve. Each step is one image layer, and runs in the project's root directory.
set -eu
prefix=/opt/deformserve
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
export UV_PROJECT_ENVIRONMENT="$prefix/venv" UV_PYTHON_DOWNLOADS=never UV_NO_CACHE=1

uv() {
    if [ ! -d "$temp_directory/tools" ]; then
        python3 -m venv "$temp_directory/tools"
        "$temp_directory/tools/bin/pip" install --quiet --no-cache-dir 'uv==0.14.*'
    fi
    "$temp_directory/tools/bin/uv" "$@"
}

read_locked_version() {
    sed -n "/^name = \"$1\"\$/{n;s/^version = \"\(.*\)\"/\1/p;}" uv.lock
}

case "$*" in
"libraries gpu")
    uv sync --frozen --no-dev --no-install-project
    ;;
"libraries cpu")
    # The locked torch and ONNX Runtime include CUDA, so their CPU builds are installed instead.
    cuda_packages='torch\|triton\|onnxruntime-gpu\|cuda-.*\|nvidia-.*'
    exclude_options=$(sed -n "/nvidia-ml-py/d; s/^name = \"\($cuda_packages\)\"\$/--no-install-package=\1/p" uv.lock)
    # shellcheck disable=SC2086
    uv sync --frozen --no-dev --no-install-project $exclude_options
    uv pip install --python "$prefix/venv" --compile-bytecode --no-deps --torch-backend cpu \
        "${CPU_TORCH:-torch==$(read_locked_version torch)}" "onnxruntime==$(read_locked_version onnxruntime)"
    ;;
project)
    # Installs from a copy, because the build writes to its source directory.
    cp -r . "$temp_directory/source"
    uv pip install --python "$prefix/venv" --compile-bytecode --no-deps "$temp_directory/source"
    ;;
bundle)
    HF_HOME="$temp_directory/hub" "$prefix/venv/bin/deformserve" export -o "$prefix/bundle"
    ;;
*)
    echo "usage: install.sh libraries cpu | libraries gpu | project | bundle" >&2
    exit 2
    ;;
esac
