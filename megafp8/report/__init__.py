"""Turn metrics files into one HTML page, with no script and nothing to fetch."""
