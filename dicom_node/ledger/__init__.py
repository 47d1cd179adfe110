"""The ledger is the SQL record of studies, jobs, deliveries and the audit log, with a spool of files."""
