# Sourced as `. setup.sh EXTRA`. Makes .venv, builds and installs the package there with that extra when
# something has changed, and puts the venv on PATH. PYTHON chooses the interpreter; CMAKE_ARGS reaches the build.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv

# ggml uses ccache where it is installed. With these, clones in other folders share its entries.
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1

installed() { command -v "$1" >/dev/null; }

stop() {
    echo "$1" >&2
    exit 1
}

build_inputs() {
    echo "$root ${CMAKE_ARGS:-} ${CC:-} ${CXX:-}"
    find pyproject.toml CMakeLists.txt cmake llama_cpp/_native/shim vendor \
        \( -path vendor/llama.cpp -o -path 'vendor/replaced-*' -o -name __pycache__ \) -prune -o -type f -exec cksum {} + | sort
}

set_up() (
    cd "$root"
    local extra=$1 python=${PYTHON:-python3} stamp=$venv/build-inputs inputs tool tools=()
    inputs=$(build_inputs)
    if [ -x "$venv/bin/python" ] && [ -d vendor/llama.cpp/models ] && [ -f "$stamp" ]; then
        case $(cat "$stamp") in "$extra $inputs" | "all $inputs") return 0 ;; esac
    fi

    installed "${CXX:-c++}" || stop "A C++ compiler is needed: apt install build-essential, or xcode-select --install."
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
            stop "Python 3.10 or newer is needed. Name it with PYTHON=/path/to/python."
        "$python" -m venv "$venv"
    fi

    echo "Installing into $venv. The first build takes several minutes."
    rm -f "$stamp"
    for tool in cmake ninja; do
        installed $tool || tools+=("$tool")
    done
    "$venv/bin/python" -m pip install --quiet --upgrade pip scikit-build-core ${tools[@]+"${tools[@]}"}
    # The build alone would fetch llama.cpp without the vocabularies and templates that the tests read.
    "$venv/bin/python" vendor/fetch.py --for tests
    # An isolated build would get new tool paths each time, and CMake would start over.
    # RPC costs a few small files, and tests/distributed needs it.
    "$venv/bin/python" -m pip install --no-build-isolation --config-settings cmake.define.GGML_RPC=ON \
        --editable ".[$extra]"
    echo "$extra $inputs" >"$stamp"
)

export PATH=$venv/bin:$PATH
set_up "$1" >&2
