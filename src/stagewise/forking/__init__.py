"""Lets a local run import the libraries once: each job is a fork of a server that has done nothing else.

The command that a rule names still runs, and stands in for its fork. It gives it its files, its environment and its
signals, and ends as the fork does. Where a fork would differ from a fresh process, the command does the work itself.
"""
