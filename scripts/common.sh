# Sourced by the other scripts. All that they make stays under build/, except Debian packages.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/build/venv
vllm_venv=$root/build/vllm # which scripts/install-vllm makes

say() {
    echo "== $*" >&2
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    if ! command -v apt-get >/dev/null; then
        say "This is not Debian or Ubuntu. Going on, assuming the equivalents of: $*"
        return
    fi
    local package missing=() as_root=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        as_root=(sudo)
        command -v sudo >/dev/null || {
            say "As root, run: apt-get install ${missing[*]}"
            return 1
        }
    fi
    say "Installing ${missing[*]}"
    "${as_root[@]}" apt-get -qq update
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=300 \
        --no-install-recommends install "${missing[@]}" >/dev/null
}

# Passes its arguments to pip, in the virtual environment.
need_python_packages() {
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}

# The same, several times faster for PyTorch. uv does not read pip's settings, so it may fail.
need_many_python_packages() {
    need_python_packages uv
    UV_SYSTEM_CERTS=1 "$venv/bin/uv" pip install --quiet --no-cache --python "$venv" "$@" ||
        need_python_packages "$@"
}

# What any build needs, and the Debian packages that are named.
need_build_packages() {
    need_packages build-essential ca-certificates cmake libevent-dev libjansson-dev libsodium-dev \
        liblz4-dev libncurses-dev libssl-dev libyajl-dev libzstd-dev opencl-c-headers ninja-build pkg-config \
        python3-dev python3-venv "$@"
}

# Builds this checkout into the virtual environment, which has scikit-build-core. Building with
# another environment than last time would start from nothing, so the tests' own is preferred.
install_checkout() {
    local builder=$root/build/venv/bin/python wheels
    "$builder" -c 'import scikit_build_core' 2>/dev/null || builder=$venv/bin/python
    wheels=$(mktemp -d "$root/build/wheels.XXXXXX")
    say "Building Carpool"
    "$builder" -m pip wheel --quiet --disable-pip-version-check --no-build-isolation --no-deps \
        --config-settings "build-dir=$root/build/wheel" --wheel-dir "$wheels" "$root"
    need_python_packages --no-deps --force-reinstall "$wheels"/*.whl
    rm -r "$wheels"
}

# The same from nothing, with the Python packages that pip is given.
need_carpool() {
    need_build_packages
    say "Installing Python packages"
    need_many_python_packages 'scikit-build-core>=0.10' "$@"
    install_checkout
}

# Keeps vLLM on loopback, and from reporting usage. The first two are for build/vllm's CPU build.
use_vllm_locally() {
    export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_HOST_IP=127.0.0.1 \
        VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 GLOO_SOCKET_IFNAME=lo UCX_NET_DEVICES=lo
    unset PYTHONDONTWRITEBYTECODE
}

# Older sanitizers cannot start under the address randomisation of newer kernels.
without_random_addresses() {
    local fixed=(setarch --addr-no-randomize)
    "${fixed[@]}" true 2>/dev/null || fixed=()
    "${fixed[@]}" "$@"
}

debian_release() {
    sed -n 's/^VERSION_CODENAME=//p' /etc/os-release
}

# The Debian archives that this machine uses, as lines of "URI SUITE".
debian_archives() {
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' 'Created-By: Packages' |
        grep -E " $(debian_release)(-security)?\$" | sort -u
}

# download_debian deb|deb-src ARCHITECTURE FOLDER PACKAGE...: fetches binary packages, or unpacks
# source ones, into a folder. It has lists of its own, so the machine's apt is left as it was.
download_debian() (
    local kind=$1 architecture=$2 folder=$3 verb=download
    [[ $kind == deb ]] || verb=source
    mkdir -p "$folder/apt/lists/partial"
    cd "$folder" || exit
    debian_archives |
        sed "s|.*|$kind [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] & main|" >apt/sources.list
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State=$PWD/apt" -o Dir::State::status=/dev/null -o "Dir::Cache=$PWD/apt"
        -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
        -o Acquire::Languages=none -o Acquire::GzipIndexes=false -o APT::Sandbox::User=root)
    "${apt[@]}" update || exit
    if ! "${apt[@]}" "$verb" "${@:4}" >/dev/null 2>&1; then
        for package in "${@:4}"; do
            "${apt[@]}" "$verb" "$package" >/dev/null 2>&1 && continue
            say "The archive lacks the newest $package. Taking the last point release's, with older fixes."
            "${apt[@]}" "$verb" "$package/$(debian_release)" >/dev/null || exit
        done
    fi
    rm -r apt
)
