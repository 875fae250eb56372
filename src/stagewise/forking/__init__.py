"""Lets a local run import the libraries once: each job is forked from a server that has only imported them.

A rule's command still runs, as a proxy for its fork: it passes on its files, environment and signals, and exits with
the fork's status. If a fork would differ from a fresh process, the command does the work itself.
"""
