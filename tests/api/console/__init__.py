"""This is a package so that its tests can share the browsers."""
