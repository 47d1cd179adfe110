"""This package reads colposcopy stills: their stains, lesions and biopsy sites."""
