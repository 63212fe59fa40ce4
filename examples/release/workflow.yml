# Copy this to .github/workflows/, and release.sh and spec.json to release/. A tag then publishes the model's bundles.
# Give the repository these:
#   variable KILN_PACKAGE   what pip installs Tensorkiln from, such as the address of a wheel
#   variable KILN_SERVER    your service, which the runner must be able to reach
#   secret   KILN_TOKEN     from `kiln token create`
name: Release the model

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

# Each tag has a group of its own. In a shared one, a new tag would cancel a tag that is still waiting.
concurrency: release-${{ github.ref }}

jobs:
  release:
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
          TARGETS: x86-64-v3 aarch64
          # SAMPLES: release/samples.npz
        run: sh release/release.sh model.onnx release/spec.json out "${LAST-}"

      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          # A release that is published on GitHub's page exists before its tag starts this workflow.
          if gh release view "$GITHUB_REF_NAME" > /dev/null 2>&1; then
            gh release upload "$GITHUB_REF_NAME" out/*
          else
            gh release create "$GITHUB_REF_NAME" out/* --verify-tag --generate-notes
          fi
