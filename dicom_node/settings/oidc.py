"""This module defines the settings for single sign-on."""

from dicom_node.settings.peers import Table


class Oidc(Table):
    """This table names an OpenID Connect provider, and says which of its groups get which role."""
