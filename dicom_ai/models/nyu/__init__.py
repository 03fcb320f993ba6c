"""NYU's four-view classifiers NYU1 and NYU2 (Wu et al., IEEE Transactions on Medical Imaging, 2019)."""
