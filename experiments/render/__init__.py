"""From saved results to figures and pages. Nothing in here measures or builds a model."""
