# Runs a campaign in shards, and merges them into one verdict. Copy this file, and call it as nightly.yml does.
name: campaign

on:
  workflow_call:
    inputs:
      candidate:
        description: A manifest, a library or a registered name
        type: string
        required: true
      against:
        description: An earlier build for --against; with against-ref it is by default the same path in that revision
        type: string
        default: ""
      against-ref:
        description: A tag, branch or commit of this repository, which is checked out in `.earlier`
        type: string
        default: ""
      install:
        description: The arguments of `cargo install` that get lma-lab, such as `--git URL lma-lab`
        type: string
        required: true
      campaign:
        description: A built-in name or a file
        type: string
        default: nightly
      time:
        description: The budget of each shard; a hosted job ends after 6h
        type: string
        default: 4h
      shards:
        type: number
        default: 4
      packages:
        description: Ubuntu packages that the candidate needs
        type: string
        default: ""

permissions:
  contents: read

env:
  CANDIDATE: ${{ inputs.candidate }}
  CAMPAIGN: ${{ inputs.campaign }}
  SHARDS: ${{ inputs.shards }}

jobs:
  prepare:
    runs-on: ubuntu-24.04
    outputs:
      shards: ${{ steps.names.outputs.shards }}
      key: ${{ steps.names.outputs.key }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: names
        run: |
          echo "shards=[$(seq -s , "$SHARDS")]" >> "$GITHUB_OUTPUT"
          echo "key=lma-$(echo "$CAMPAIGN $CANDIDATE" | sha256sum | cut -c 1-12)" >> "$GITHUB_OUTPUT"
      - env:
          INSTALL: ${{ inputs.install }}
        run: |
          read -ra arguments <<< "$INSTALL"
          cargo install --locked --root "$RUNNER_TEMP/lab" "${arguments[@]}"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ steps.names.outputs.key }}-program
          path: ${{ runner.temp }}/lab/bin/lma-lab
          overwrite: true

  shard:
    needs: prepare
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.prepare.outputs.shards) }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: ${{ needs.prepare.outputs.key }}-program
          path: ${{ runner.temp }}
      - if: inputs.against-ref != ''
        uses: actions/checkout@v4
        with:
          ref: ${{ inputs.against-ref }}
          path: .earlier
          persist-credentials: false
      # Regressions come from the repository, in lma-out/corpus/regressions, and never from the cache.
      - uses: actions/cache/restore@v4
        with:
          path: |
            lma-out/corpus/inputs
            lma-out/corpus/findings
            runs
          key: ${{ needs.prepare.outputs.key }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ${{ needs.prepare.outputs.key }}-
      - if: inputs.packages != ''
        env:
          PACKAGES: ${{ inputs.packages }}
        run: sudo apt-get update && xargs sudo apt-get install -y <<< "$PACKAGES"
      - name: Run the shard
        env:
          SHARD: ${{ matrix.shard }}
          TIME: ${{ inputs.time }}
          AGAINST: ${{ inputs.against || inputs.against-ref && format('.earlier/{0}', inputs.candidate) || '' }}
        # The verdict is the merge's. Only bad input, which is exit code 2, fails a shard.
        run: |
          chmod +x "$RUNNER_TEMP/lma-lab"
          "$RUNNER_TEMP/lma-lab" test -a "$CANDIDATE" --campaign "$CAMPAIGN" --time "$TIME" \
            ${AGAINST:+--against "$AGAINST"} \
            --seed "$GITHUB_RUN_ID" --shard "$SHARD/$SHARDS" -o shard || [ $? -ne 2 ]
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: ${{ needs.prepare.outputs.key }}-shard-${{ matrix.shard }}-${{ github.run_attempt }}
          path: shard

  merge:
    needs: [prepare, shard]
    if: ${{ !cancelled() && needs.prepare.result == 'success' }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: ${{ needs.prepare.outputs.key }}-program
          path: ${{ runner.temp }}
      # Every attempt is merged, so that running a shard again cannot hide its failure.
      - uses: actions/download-artifact@v4
        with:
          pattern: ${{ needs.prepare.outputs.key }}-shard-*
          path: shards
      - uses: actions/cache/restore@v4
        id: cache
        with:
          path: |
            lma-out/corpus/inputs
            lma-out/corpus/findings
            runs
          key: ${{ needs.prepare.outputs.key }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ${{ needs.prepare.outputs.key }}-
      - name: Merge
        id: merge
        run: |
          chmod +x "$RUNNER_TEMP/lma-lab"
          "$RUNNER_TEMP/lma-lab" merge shards -o runs --json > verdict.json || code=$?
          run=$(jq -er .run verdict.json)
          echo "run=$run" >> "$GITHUB_OUTPUT"
          cat "$run/summary.md" >> "$GITHUB_STEP_SUMMARY"
          # The next night needs only this run to compare with.
          find "$PWD/runs" -mindepth 4 -maxdepth 4 ! -path "$run" -exec rm -r {} +
          exit "${code:-0}"
      - if: ${{ !cancelled() && steps.merge.outputs.run }}
        uses: actions/cache/save@v4
        with:
          path: |
            lma-out/corpus/inputs
            lma-out/corpus/findings
            runs
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - if: ${{ !cancelled() && steps.merge.outputs.run }}
        uses: actions/upload-artifact@v4
        with:
          name: ${{ needs.prepare.outputs.key }}-evidence-${{ github.run_attempt }}
          path: ${{ steps.merge.outputs.run }}
      - if: ${{ !cancelled() && steps.merge.outputs.run }}
        uses: test-summary/action@v2
        with:
          paths: ${{ steps.merge.outputs.run }}/junit.xml
