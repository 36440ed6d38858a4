"""The formats of data files: JSON Lines, JSON, CSV, TSV, Parquet and Arrow. files/ offers them to users."""
