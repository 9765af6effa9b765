"""What every notebook shares: parameters, run folders, statistics, the claims ledger, plots and widgets."""
