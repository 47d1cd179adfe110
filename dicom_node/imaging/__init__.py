"""Reading DICOM images: headers, frames and routing."""
