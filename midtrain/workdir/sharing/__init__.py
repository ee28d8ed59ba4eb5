"""What ties a workdir to others: the sources that workdirs read of each other, and the recipes that share one."""
