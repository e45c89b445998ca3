apiVersion: v2
name: holdfast
description: Keeps a silent edge node's pods in place and Ready until its autonomy duration ends
type: application
version: 0.2.0
appVersion: 0.2.0
# ValidatingAdmissionPolicy and a webhook's matchConditions are stable from here on.
kubeVersion: ">=1.30.0-0"
