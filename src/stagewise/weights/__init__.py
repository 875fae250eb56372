"""Anyone's weights: finds, reads, loads and converts them without running their code."""
