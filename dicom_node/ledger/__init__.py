"""The SQL record of studies, jobs, deliveries and the audit log, and the spool of files beside it."""
