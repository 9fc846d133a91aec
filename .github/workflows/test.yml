name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    name: ${{ matrix.script }} on Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { script: test, python: "3.11" }
          - { script: test, python: "3.15" }
          - { script: test-newest, python: "3.13" }
          - { script: test-lowest, python: "3.11" }
          - { script: check-install, python: "3.13" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # The tests run workers of the first release beside the new ones.
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install Redis, PostgreSQL and their proxies
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y redis-server nutcracker postgresql pgbouncer
      - run: scripts/${{ matrix.script }}
