"""Reads what earlier releases stored. The rest of the library reads only the current format."""
