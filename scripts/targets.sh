# Sourced by the scripts that build for another target and check it. Each of them keeps its files below build/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1

stop() {
    echo "$1" >&2
    exit 1
}

# debian_packages PACKAGE...   Installs those that are missing, which needs root.
debian_packages() {
    local package missing=()
    for package in "$@"; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || stop "Install these Debian packages first: ${missing[*]}"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_packages FOLDER ARGUMENT...   An environment from conda-forge, made again when the arguments change.
conda_packages() {
    local folder=$1
    shift
    [ "$(cat "$folder/.arguments" 2>/dev/null)" != "$*" ] || return 0
    command -v micromamba >/dev/null || stop "This check installs its tools with micromamba. Put it on PATH."
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >/dev/null
    echo "$*" >"$folder/.arguments"
}

# Puts the tools that build and repair a wheel on PATH. Their paths stay the same, so CMake's builds are incremental.
use_wheel_tools() {
    local tools=$root/build/wheel-tools
    if [ ! -x "$tools/bin/patchelf" ]; then
        "${PYTHON:-python3}" -m venv "$tools"
        "$tools/bin/python" -m pip install --quiet --upgrade pip scikit-build-core cmake ninja wheel auditwheel patchelf
    fi
    export PATH=$tools/bin:$PATH
}

# build_wheel PROJECT BUILD_FOLDER WHEEL_FOLDER [NAME=VALUE]...   The pairs are CMake's options.
build_wheel() {
    local project=$1 build=$2 wheels=$3 option settings=()
    shift 3
    for option in "$@"; do
        settings+=(--config-settings "cmake.define.$option")
    done
    rm -f "$wheels"/*.whl
    "$root/build/wheel-tools/bin/python" -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$wheels" \
        --config-settings "build-dir=$build" ${settings[@]+"${settings[@]}"} "$project"
}

# Sets MODEL and MMPROJ to SmolVLM's files. Unless the caller named them, the development set-up makes them.
find_smolvlm() {
    if [ -z "${MODEL:-}" ]; then
        { read -r MODEL && read -r MMPROJ; } < <(
            . "$root/scripts/setup.sh" test
            cd "$root" && python -c 'from tests.support import models; print(*models.smolvlm(), sep="\n")'
        )
    fi
    MODEL=$(realpath "$MODEL") MMPROJ=$(realpath "$MMPROJ")
}

# describe_house VENV [OPTION]...   The main job, through that venv's `llama-cpp` command. Needs find_smolvlm.
describe_house() {
    local venv=$1 answer
    shift
    (cd "$root/examples" && "$venv/bin/python" -B -c 'import sys, describe; describe.draw_house().save(sys.argv[1])' \
        "$venv/house.png")
    answer=$("$venv/bin/llama-cpp" chat "$MODEL" --mmproj "$MMPROJ" --image "$venv/house.png" --temperature 0 \
        --max-tokens 24 "$@" "What is in this picture?")
    echo "$answer"
    grep -qi house <<<"$answer" || stop "FAILED: the answer names no house."
}
