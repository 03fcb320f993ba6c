"""Support for long-running jobs: distribution over a cluster, memory tuning and progress reporting."""
