"""One file for each model family, built from `layers`. `registry` finds the family of a checkpoint."""
