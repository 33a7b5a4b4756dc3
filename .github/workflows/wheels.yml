# Builds every wheel, checks each on a machine without a GPU, and keeps them as artifacts. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  portable:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the shader compiler
        if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-root-path: ${{ runner.temp }}/mamba
          environment-name: vulkan
          create-args: --channel conda-forge shaderc libvulkan-headers libvulkan-loader spirv-headers
          init-shell: none
      - name: Turn Vulkan on
        if: runner.os == 'Linux'
        run: |
          # cibuildwheel's container sees this machine below /host.
          sdk="/host$RUNNER_TEMP/mamba/envs/vulkan"
          echo "CIBW_ENVIRONMENT=VULKAN_SDK='$sdk' CMAKE_ARGS=-DGGML_VULKAN=ON" >>"$GITHUB_ENV"
          echo "CIBW_TEST_COMMAND=python {project}/scripts/check_package.py --portable --backend vulkan" >>"$GITHUB_ENV"
      - run: python -m pip install "cibuildwheel>=4.4,<5"
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: portable-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  # With MinGW, because Visual C++ cannot compile our CPU kernels. The CUDA backend meets it through C functions only.
  portable-windows:
    runs-on: ubuntu-24.04
    container: python:3.12-bookworm
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: scripts/build-wheel --windows
      - uses: actions/upload-artifact@v4
        with:
          name: portable-windows-2022
          path: dist/*.whl
          if-no-files-found: error

  cuda-linux:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:${{ matrix.toolkit }}-devel-rockylinux8
    strategy:
      fail-fast: false
      matrix:
        include:
          - { cuda: 12, toolkit: 12.8.1 }
          - { cuda: 13, toolkit: 13.0.2 }
    steps:
      - run: dnf install --assumeyes gcc-toolset-13-gcc-c++ git python3.12-pip
      - uses: actions/checkout@v5
      - name: Build
        run: |
          export PATH=/opt/rh/gcc-toolset-13/root/usr/bin:$PATH
          python3.12 -m pip install auditwheel patchelf
          python3.12 -m pip wheel --verbose --no-deps --wheel-dir unrepaired ./backends/cuda${{ matrix.cuda }}
          # The driver, NVIDIA's packages and the portable wheel bring these.
          auditwheel repair --exclude 'libcu*' --exclude 'libggml-base*' --wheel-dir dist unrepaired/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: cuda${{ matrix.cuda }}-ubuntu-24.04
          path: dist/*.whl
          if-no-files-found: error

  cuda-windows:
    runs-on: windows-2022
    strategy:
      fail-fast: false
      matrix:
        include:
          - { cuda: 12, toolkit: 12.8.1 }
          - { cuda: 13, toolkit: 13.0.2 }
    env:
      CMAKE_GENERATOR: Ninja
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: ilammy/msvc-dev-cmd@v1
      - uses: Jimver/cuda-toolkit@v0.2.29
        with:
          cuda: ${{ matrix.toolkit }}
          method: network
      # Bash would put its own `link` before Visual C++'s.
      - run: python -m pip wheel --verbose --no-deps --wheel-dir dist ./backends/cuda${{ matrix.cuda }}
        shell: pwsh
      - uses: actions/upload-artifact@v4
        with:
          name: cuda${{ matrix.cuda }}-windows-2022
          path: dist/*.whl
          if-no-files-found: error

  # As a user installs them: no compiler and no toolkit.
  check:
    needs: [portable, portable-windows, cuda-linux, cuda-windows]
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2022]
        cuda: [12, 13]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v5
        with:
          pattern: "{portable,cuda${{ matrix.cuda }}}-${{ matrix.os }}"
          merge-multiple: true
          path: dist
      - run: python -m pip install dist/*.whl
      - run: python scripts/check_package.py --portable --backend vulkan --backend cuda
