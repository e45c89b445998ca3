# Wraps the files that packaging/rpm/build has staged.

# The program is for another architecture, and already stripped.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
# The same bytes from every build.
%global _buildhost reproducible
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: holdfast
Version: %{agent_version}
Release: 1
Summary: Edge autonomy agent for Kubernetes nodes
License: Apache-2.0
Group: System/Daemons
Packager: %{maintainer}
AutoReqProv: no
# In an image's transaction, systemctl is then there to apply the presets.
OrderWithRequires: systemd

%description
holdfast stands between a node's clients and the API server, and keeps a
crash-safe replica of what they read. When the cloud is away, the node's pods
keep running, and come back after a power cut.

%install
cp -a "%{staged}/." "%{buildroot}"

%post -f %{_sourcedir}/post

%preun -f %{_sourcedir}/preun

%postun -f %{_topdir}/postun

%files
%dir /etc/holdfast
%dir /etc/holdfast/holdfast.conf.d
%config(noreplace) /etc/holdfast/holdfast.conf
/usr/bin/holdfast
/usr/lib/systemd/system/*
/usr/lib/systemd/system-preset/*
/usr/share/bash-completion
/usr/share/fish
/usr/share/holdfast
/usr/share/zsh
%doc /usr/share/man/man1/*
%dir /usr/share/licenses/holdfast
%license /usr/share/licenses/holdfast/LICENSE
%license /usr/share/licenses/holdfast/NOTICES

%changelog
* %{day} %{maintainer} - %{version}-%{release}
- Package holdfast %{version}.
