
api
Podweb"u ê