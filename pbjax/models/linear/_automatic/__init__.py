"""What stands behind `PACBayesClassifier`: it owns the split, the scaling and the tuning."""
