"""Tables as datasets, and the preprocessing that is fitted on them."""
