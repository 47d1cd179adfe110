from dicom_node.cli import main

main(prog_name="scopenode")
