"""Turns a description into the executor's flat program."""
