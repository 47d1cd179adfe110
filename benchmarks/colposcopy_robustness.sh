#!/usr/bin/env bash
# Trains small versions of the recipes paper, tolerant and robust on generated cases, and stresses each.
# Usage: benchmarks/colposcopy_robustness.sh FOLDER, with scopenode on the PATH.
set -euo pipefail
mkdir -p "$1" && cd "$1"

scopenode dataset generate colposcopy --out training-cases --patients 300 --rows 112 --seed 0
scopenode dataset generate colposcopy --out unseen-cases --patients 120 --rows 112 --seed 1

measure() { # name, input dropout, augmentation
  cat >"$1.toml" <<RECIPE
extends = "tiny"
defaults = { augmentation = "$3" }
networks = { classifier = { input_dropout = $2 }, acetic_detector = false, iodine_detector = false }
RECIPE
  scopenode train colposcopy --data training-cases --recipe "$1.toml" --out "$1"
  scopenode evaluate "$1" --data unseen-cases --stress --out "$1-evaluation"
}

measure paper 0 colour
measure tolerant 0.15 colour
measure robust 0.15 device
