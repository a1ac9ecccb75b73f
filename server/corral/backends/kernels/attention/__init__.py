"""Flash attention whose result for a token does not depend on its batch or its cells."""
