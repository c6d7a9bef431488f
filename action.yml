name: bnfold
description: Fold the normalizations of ONNX models, verify the result, and write a job summary.
inputs:
  models:
    description: Files or folders, one on each line. For verify and compare, the two models of a pair, or a folder of pairs.
    required: true
  command:
    description: fuse, inspect, verify, compare or quantize.
    default: fuse
  flags:
    description: Other flags, such as --max-kept 0. Quote as in a shell; nothing is expanded.
    default: ""
  report:
    description: Where to write the HTML report. Empty for none, which installs faster.
    default: bnfold-report.html
  python:
    description: The Python to install bnfold for, 3.11 or later.
    default: python3
outputs:
  status:
    description: ok, mismatch, gate-failed, unverified, error or interrupted.
    value: ${{ steps.run.outputs.status }}
  json:
    description: The path of the JSON result.
    value: ${{ steps.run.outputs.json }}
runs:
  using: composite
  steps:
    # Inputs go through the environment. Within `run`, they would become part of the script.
    - id: run
      shell: bash
      env:
        BNFOLD_COMMAND: ${{ inputs.command }}
        BNFOLD_MODELS: ${{ inputs.models }}
        BNFOLD_FLAGS: ${{ inputs.flags }}
        BNFOLD_REPORT: ${{ inputs.report }}
        BNFOLD_PYTHON: ${{ inputs.python }}
      # With exec, a cancel reaches Python and not only the shell.
      run: 'exec "$BNFOLD_PYTHON" -I "$GITHUB_ACTION_PATH/action/run.py"'
