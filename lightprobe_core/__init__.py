"""What every package needs: errors, lines, files, downloads and progress. It is free of torch."""
