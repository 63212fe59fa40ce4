# Copy this to .github/workflows/, and release.sh and spec.json to release/. A tag then publishes the model's bundles,
# once each has passed its self-test on its own system. This workflow has been linted, but has never run on GitHub.
# Give the repository these:
#   variable KILN_PACKAGE   what pip installs Tensorkiln from, such as the address of a wheel
#   variable KILN_SERVER    your service, which the runner must be able to reach
#   secret   KILN_TOKEN     from `kiln token create`
name: Release the model

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

# Each tag has a group of its own. In a shared one, a new tag would cancel a tag that is still waiting.
concurrency: release-${{ github.ref }}

jobs:
  compile:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install kiln
        env:
          PACKAGE: ${{ vars.KILN_PACKAGE }}
        run: pip install "$PACKAGE"

      - name: Fetch the last release's reports
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          # Other releases, such as those from before this workflow, have nothing to compare with.
          tags=$(gh api --paginate 'repos/{owner}/{repo}/releases' --jq '
            .[] | select((.draft or .prerelease or .tag_name == env.GITHUB_REF_NAME) | not)
                | select(any(.assets[]; .name | endswith(".placement.json"))) | .tag_name')
          if [ -n "$tags" ]; then
            gh release download "$(head -n 1 <<< "$tags")" --dir last --pattern '*.json' --pattern SHA256SUMS
            echo "LAST=last" >> "$GITHUB_ENV"
          fi

      - name: Compile, gate and compare
        env:
          SERVER: ${{ vars.KILN_SERVER }}
          KILN_TOKEN: ${{ secrets.KILN_TOKEN }}
          # Each of these needs a runner in the next job.
          TARGETS: x86-64-v3 aarch64 x86-64-v3-windows aarch64-macos x86-64-v3-macos
          # SAMPLES: release/samples.npz
        run: |
          # No worker can run a library for macOS, and few one for Windows. Their self-tests are their gate instead.
          for target in $TARGETS; do
            own=release/spec.$target.json
            if [[ $target =~ -(windows|macos)$ && ! -f $own ]]; then
              jq 'del(.require.verified)' release/spec.json > "$own"
            fi
          done
          sh release/release.sh model.onnx release/spec.json out "${LAST-}"

      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: out

  selftest:
    needs: compile
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: x86-64-v3, runner: ubuntu-latest }
          - { target: aarch64, runner: ubuntu-24.04-arm }
          - { target: x86-64-v3-windows, runner: windows-latest }
          - { target: aarch64-macos, runner: macos-latest }
          - { target: x86-64-v3-macos, runner: macos-15-intel }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: release
          path: out

      - name: Run the self-test
        shell: bash
        env:
          TARGET: ${{ matrix.target }}
        run: |
          mkdir bundle
          tar -xzf "out/$TARGET.tar.gz" -C bundle
          program=bundle/selftest
          [ ! -f $program.exe ] || program=$program.exe
          # A self-test that has no answers to compare with also exits with 0, so its verdict is read too.
          $program | tee printed
          grep --quiet '^passed' printed

  publish:
    needs: selftest
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: release
          path: out

      - name: Publish
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: |
          # A release that is published on GitHub's page exists before its tag starts this workflow.
          if gh release view "$GITHUB_REF_NAME" > /dev/null 2>&1; then
            gh release upload "$GITHUB_REF_NAME" out/*
          else
            gh release create "$GITHUB_REF_NAME" out/* --verify-tag --generate-notes
          fi
