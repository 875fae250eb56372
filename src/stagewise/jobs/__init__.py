"""The kinds of job, the graph that they form for a plan, and the running of one job."""
