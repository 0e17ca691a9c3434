"""Dataset fingerprints, splits, the plan and preprocessing."""
