name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-24.04, python: "3.11", pins: jax==0.10.2 jaxlib==0.10.2, more: test-slow test-native test-gpu-compile}
          - {os: ubuntu-24.04, python: "3.13", more: test-libraries test-install test-commands}
          - {os: ubuntu-24.04, python: "3.12", more: test-examples test-peers}
          - {os: ubuntu-24.04-arm, python: "3.13", more: test-slow test-native}
          - {os: macos-15, python: "3.13"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test ${{ matrix.more }} PINS="${{ matrix.pins }}"

  nightly:
    name: JAX's nightly
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test-nightly
        env:
          JAX_NIGHTLY_INDEX: ${{ vars.JAX_NIGHTLY_INDEX }}

  wheels:
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make wheels
