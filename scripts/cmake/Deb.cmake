# For cpack --config: makes a .deb of the files under $IDIST_DEB_TREE. scripts/package sets the rest.
set(CPACK_GENERATOR DEB)
set(CPACK_INSTALLED_DIRECTORIES "$ENV{IDIST_DEB_TREE};.")
set(CPACK_PACKAGE_NAME idistrun)
set(CPACK_PACKAGE_FILE_NAME idistrun)
set(CPACK_PACKAGE_CONTACT "The idistrun authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "launcher for distributed training, in place of torchrun")
set(CPACK_PACKAGE_DESCRIPTION "idistrun starts workers on one node or many, names the rank that really failed,
and leaves nothing running. PyTorch scripts run under it unchanged.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "openssh-client, python3")
