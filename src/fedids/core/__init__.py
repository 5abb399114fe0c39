"""What every other package uses: errors, signed records, stored files, addresses and plug-ins."""
