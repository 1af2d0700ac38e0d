"""Recording and comparing runs, finding a NaN, and the porting report."""
