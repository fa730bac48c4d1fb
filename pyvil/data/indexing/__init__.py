"""From folders, tables and arrays to an index of examples."""
