"""Writes the files that specc reads, at tiny sizes or with their makers' own code."""
