# Prune a model and gate it on an audit. Keep it as an artifact, or push it to the Hub with its audit.
#
# 1. Copy this file to .github/workflows/prune.yml, and toxprune.toml to the top of the repository.
# 2. Fill in TOXPRUNE_URL.
# 3. To push, or to read a gated model, add a repository secret named HF_TOKEN.
name: Prune

on:
  push:
    # Without this filter, every pushed tag would start a run, because `paths` does not apply to tags.
    branches: ["**"]
    # The settings, and the directories for the files that they name.
    paths: [toxprune.toml, "wordlists/**", "prompts/**", .github/workflows/prune.yml]
  workflow_dispatch:
    inputs:
      config:
        description: The settings of prune and audit
        default: toxprune.toml
        required: true
      repo:
        description: The Hub repo to push to. Leave it empty to publish nothing
      run-id:
        description: Push the model that this earlier run audited. Leave it empty to prune and audit now
      replace:
        description: Replace a model that the repo already contains
        type: boolean
        default: false

permissions:
  actions: read  # to download an earlier run's artifact
  contents: read

env:
  # Where you get ToxPrune from, pinned to a commit or a tag.
  TOXPRUNE_URL: git+https://example.com/OWNER/toxprune.git@COMMIT
  # Inputs reach the shell as variables. Interpolated into a command, they would run as code.
  CONFIG: ${{ inputs.config || 'toxprune.toml' }}
  REPO: ${{ inputs.repo }}
  RUN_ID: ${{ inputs.run-id }}

jobs:
  prune:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
          cache: pip
          cache-dependency-path: .github/workflows/prune.yml
      - name: Install
        run: |
          # The default build of torch brings gigabytes of CUDA, and this runner has no GPU.
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$TOXPRUNE_URL"

      # A pull request from a fork can read a public repository's caches, which would undo a model's gating.
      - name: Cache the source model
        if: env.RUN_ID == '' && github.event.repository.private
        uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface/hub
          key: hub-${{ hashFiles(env.CONFIG) }}

      - name: Prune and verify
        if: env.RUN_ID == ''
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: >-
          toxprune prune --config="$CONFIG" --output="$RUNNER_TEMP/pruned" --summary="$GITHUB_STEP_SUMMARY"

      # Exits with 3 beyond a limit, which stops the job before anything is published.
      # The empty --url makes it audit the new directory, even if the settings name a server.
      - name: Audit
        if: env.RUN_ID == ''
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: >-
          toxprune audit "$RUNNER_TEMP/pruned" --record --config="$CONFIG" --summary="$GITHUB_STEP_SUMMARY"
          --report="$RUNNER_TEMP/audit.html" --url="" --json > "$RUNNER_TEMP/audit.json"

      - name: Keep the report
        if: ${{ !cancelled() && env.RUN_ID == '' }}
        uses: actions/upload-artifact@v7
        with:
          name: audit
          path: ${{ runner.temp }}/audit.*
          if-no-files-found: ignore
          retention-days: 14

      - name: Download the audited model
        if: env.RUN_ID != ''
        uses: actions/download-artifact@v8
        with:
          name: pruned-model
          path: ${{ runner.temp }}/pruned
          run-id: ${{ env.RUN_ID }}
          github-token: ${{ github.token }}

      - name: Require a passed audit
        run: |
          if ! grep -q '^ "ok": true' "$RUNNER_TEMP/pruned/toxprune-audit.json"; then
            echo "The model has passed no audit. Add max-rate to the settings." >&2
            exit 2
          fi

      # Any GitHub user can download a public repository's artifacts, which would undo a model's gating.
      - name: Keep the model
        if: env.REPO == '' && env.RUN_ID == '' && github.event.repository.private
        uses: actions/upload-artifact@v7
        with:
          name: pruned-model
          path: ${{ runner.temp }}/pruned
          compression-level: 0  # weights hardly compress
          include-hidden-files: true  # verification needs every file
          if-no-files-found: error
          retention-days: 14

      # Checks every file and the audit's record against the manifest first.
      # Refuses to put a gated model in a public repo that has no gate.
      - name: Push to the Hub
        if: env.REPO != ''
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          REPLACE: ${{ inputs.replace && 'yes' || '' }}
        run: toxprune push ${REPLACE:+--replace} -- "$RUNNER_TEMP/pruned" "$REPO"
