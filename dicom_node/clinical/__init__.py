"""Clinical and laboratory data, as headers and spreadsheets state them."""
