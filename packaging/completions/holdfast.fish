# Print an optspec for argparse to handle cmd's options that are independent of any subcommand.
function __fish_holdfast_global_optspecs
    string join \n config= kubeconfig= context= node-name= root-dir= working-mode= server-addr= lb-mode= bind-proxy-address= proxy-port= bind-address= serve-port= bind-site-address= site-port= lend-node-identity= cache-size= write-budget= flush-interval= log-level= proxy-secure-port= enable-dummy-if= dummy-if-name= dummy-if-ip= enable-resource-filter= disabled-resource-filters= extra-resource-filters= nodepool-name= enable-node-pool= enable-pool-service-topology= pool-scope-resources= bootstrap-mode= bootstrap-file= join-token= discovery-token-ca-cert-hash= discovery-token-unsafe-skip-ca-verification= hub-cert-organizations= kubelet-root-dir= container-runtime-endpoint= cni-conf-dir= pod-logs-dir= namespace= disk-cache-path= pod-manifest-path= h/help V/version
end

function __fish_holdfast_needs_command
    # Figure out if the current invocation already has a command.
    set -l cmd (commandline -opc)
    set -e cmd[1]
    argparse -s (__fish_holdfast_global_optspecs) -- $cmd 2>/dev/null
    or return
    if set -q argv[1]
        # Also print the command, so this can be used to figure out what it is.
        echo $argv[1]
        return 1
    end
    return 0
end

function __fish_holdfast_using_subcommand
    set -l cmd (__fish_holdfast_needs_command)
    test -z "$cmd"
    and return 1
    contains -- $cmd[1] $argv
end

complete -c holdfast -n "__fish_holdfast_needs_command" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l kubeconfig -d 'The node\'s own kubeconfig, which points at the real API server. Where the default is absent, that of k0s is used' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l context -d 'Which of the kubeconfig\'s contexts to use [default: its current one]' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l node-name -d 'This node\'s name in the cluster [default: the one in its certificate, else the host name]' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l working-mode -d 'What kind of node this is' -r -f -a "edge\t'Keep a replica, and report whether the node could reboot without the cloud'
cloud\t'Only forward, with no autonomy'"
complete -c holdfast -n "__fish_holdfast_needs_command" -l server-addr -d 'API servers, separated by commas [default: the kubeconfig\'s]' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l lb-mode -d 'How to choose among several servers' -r -f -a "rr\t'Take turns among the servers that answer'
priority\t'Use the first server that answers'"
complete -c holdfast -n "__fish_holdfast_needs_command" -l bind-proxy-address -d 'Address of the listener for kubelet and other clients' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l proxy-port -d 'Port of the listener for kubelet' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l bind-address -d 'Address of the listener for health, metrics and the other admin routes' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l serve-port -d 'Port of that listener' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l bind-site-address -d 'Address of the listener for the other nodes of the site, if the Node is in one [default: all]' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l site-port -d 'Port of the listener for the site' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l lend-node-identity -d 'Who else acts as the node by sending no credentials, besides root and holdfast\'s own user outside pods: uids, `pods` (those users inside pods too) or `anyone` (on this host)' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l cache-size -d 'Disk space for the replica, such as 200MB or 1GiB. What the node\'s pods need is kept even beyond it' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l write-budget -d 'Bytes that may be written to flash in a day. Past it, all but what a boot needs is stored later' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l flush-interval -d 'How long a change that no boot needs may wait to be written with others, such as 30s or 5min' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l log-level -d 'error, warn, info or debug' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l proxy-secure-port -d 'Port of the TLS listener for pods' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l enable-dummy-if -d 'Whether to make an interface for the pods\' listener. If not, it uses --bind-proxy-address' -r -f -a "true\t''
false\t''"
complete -c holdfast -n "__fish_holdfast_needs_command" -l dummy-if-name -d 'Name of that interface' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l dummy-if-ip -d 'Address of that interface [default: 169.254.2.1, or fd00::2:1 if --bind-address is IPv6]' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l enable-resource-filter -d 'Whether any filter runs' -r -f -a "true\t''
false\t''"
complete -c holdfast -n "__fish_holdfast_needs_command" -l disabled-resource-filters -d 'Filters to turn off, separated by commas, or * for all' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l extra-resource-filters -d 'Filters to turn on that are off by default: imagepullpolicy' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l nodepool-name -d 'This node\'s pool [default: the Node\'s label apps.openyurt.io/nodepool]' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l enable-node-pool -d 'Whether to find the pool\'s nodes in its NodePool' -r -f -a "true\t''
false\t''"
complete -c holdfast -n "__fish_holdfast_needs_command" -l enable-pool-service-topology -d 'Whether to find them in its NodeBuckets instead' -r -f -a "true\t''
false\t''"
complete -c holdfast -n "__fish_holdfast_needs_command" -l pool-scope-resources -d 'Resources that all clients share one copy of, besides Services and EndpointSlices, each as group/version/resource' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l bootstrap-mode -d 'Whose certificate to use [default: token with --bootstrap-file or --join-token, else kubeletcertificate]' -r -f -a "kubeletcertificate\t'The kubeconfig\'s credentials, which kubelet renews'
token\t'A certificate that the agent asks for and renews'"
complete -c holdfast -n "__fish_holdfast_needs_command" -l bootstrap-file -d 'A kubeconfig with which to ask for a certificate when the node has none that works' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l join-token -d 'A bootstrap token for the same. Every user can read a command line, so prefer a file' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l discovery-token-ca-cert-hash -d 'The cluster\'s CA for --join-token, as `kubeadm token create --print-join-command` gives it' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l discovery-token-unsafe-skip-ca-verification -d 'Whether, without that, to trust whichever server knows the token' -r -f -a "true\t''
false\t''"
complete -c holdfast -n "__fish_holdfast_needs_command" -l hub-cert-organizations -d 'Further groups to ask for in the agent\'s own certificate, separated by commas' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l kubelet-root-dir -d 'kubelet\'s --root-dir, which has its config.yaml and its pods\' directories [default: /var/lib/kubelet, or that of k0s]' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l container-runtime-endpoint -d 'The container runtime\'s socket, as kubelet is given it [default: unix:///run/containerd/containerd.sock, or that of k0s]' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l cni-conf-dir -d 'Where the container runtime finds the network plugin\'s configuration' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l pod-logs-dir -d 'kubelet\'s podLogsDir' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l namespace -d 'Where the ConfigMap yurt-hub-cfg is' -r
complete -c holdfast -n "__fish_holdfast_needs_command" -l disk-cache-path -d 'yurthub\'s cache, to start from [default: /etc/kubernetes/cache/ under the name yurthub, else none]' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -l pod-manifest-path -d 'kubelet\'s directory of static pods, in which an OTA upgrade replaces a manifest' -r -F
complete -c holdfast -n "__fish_holdfast_needs_command" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c holdfast -n "__fish_holdfast_needs_command" -s V -l version -d 'Print version'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "status" -d 'Show the link, autonomy, the store and the certificate on one screen'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "check" -d 'Say whether this node could reboot offline now; exit with 1, naming each obstacle, if not'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "pods" -d 'List this node\'s pods as they are now, and say why any is not running'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "logs" -d 'Print a container\'s log'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "restart" -d 'Restart a pod\'s containers, and wait until they run'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "events" -d 'List this node\'s events'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "kubeconfig" -d 'Print a kubeconfig with which kubectl and k9s show this node\'s pods, logs and events'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "report" -d 'Write an archive for support, with no Secret, token or key in it'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "cache" -d 'List what is stored, or print stored objects. Also works while the agent is stopped'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "config" -d 'Test config files before they are rolled out'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "kubelet" -d 'Move kubelet behind the agent, or back'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "clock" -d 'Step the clock forward, never back, to when this node was last online. For use at boot'
complete -c holdfast -n "__fish_holdfast_needs_command" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c holdfast -n "__fish_holdfast_using_subcommand status" -s o -l output -d 'How to print the answer' -r -f -a "text\t''
json\t''"
complete -c holdfast -n "__fish_holdfast_using_subcommand status" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand status" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand status" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand check" -s o -l output -d 'How to print the answer' -r -f -a "text\t''
json\t''"
complete -c holdfast -n "__fish_holdfast_using_subcommand check" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand check" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand check" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand pods" -s n -l namespace -d 'Only those in this namespace' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand pods" -s o -l output -d 'How to print them' -r -f -a "text\t''
wide\t''
json\t''
name\t''"
complete -c holdfast -n "__fish_holdfast_using_subcommand pods" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand pods" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand pods" -s A -l all-namespaces -d 'Those of all namespaces, which is the default'
complete -c holdfast -n "__fish_holdfast_using_subcommand pods" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -s n -l namespace -d 'Its namespace, which is needed only if several have a pod of that name' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -s c -l container -d 'Which of its containers [default: the first]' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -l tail -d 'Only so many of the last lines; -1 for all' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -l since -d 'Only what is newer than this, such as 90s or 2h' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -s f -l follow -d 'Go on until the container exits'
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -s p -l previous -d 'The log of its run before the last restart'
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -l timestamps -d 'Begin each line with its time'
complete -c holdfast -n "__fish_holdfast_using_subcommand logs" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand restart" -s n -l namespace -d 'Its namespace, which is needed only if several have a pod of that name' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand restart" -s c -l container -d 'Only this one of its containers' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand restart" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand restart" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand restart" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand events" -s n -l namespace -d 'Only those in this namespace' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand events" -s o -l output -d 'How to print them' -r -f -a "text\t''
wide\t''
json\t''
name\t''"
complete -c holdfast -n "__fish_holdfast_using_subcommand events" -l for -d 'Only those of one object, such as pod/web' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand events" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand events" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand events" -s A -l all-namespaces -d 'Those of all namespaces, which is the default'
complete -c holdfast -n "__fish_holdfast_using_subcommand events" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubeconfig" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubeconfig" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubeconfig" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand report" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand report" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand report" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand cache" -s n -l namespace -d 'Only those in this namespace' -r
complete -c holdfast -n "__fish_holdfast_using_subcommand cache" -s o -l output -d 'How to print the answer' -r -f -a "text\t''
json\t''"
complete -c holdfast -n "__fish_holdfast_using_subcommand cache" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand cache" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand cache" -l show-secrets -d 'Print the values and annotations of Secrets too'
complete -c holdfast -n "__fish_holdfast_using_subcommand cache" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and not __fish_seen_subcommand_from check help" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and not __fish_seen_subcommand_from check help" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and not __fish_seen_subcommand_from check help" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and not __fish_seen_subcommand_from check help" -f -a "check" -d 'Name every mistake in the config files, and exit with 2 if there is one'
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and not __fish_seen_subcommand_from check help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and __fish_seen_subcommand_from check" -s o -l output -d 'How to print the answer' -r -f -a "text\t''
json\t''"
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and __fish_seen_subcommand_from check" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and __fish_seen_subcommand_from check" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and __fish_seen_subcommand_from check" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and __fish_seen_subcommand_from help" -f -a "check" -d 'Name every mistake in the config files, and exit with 2 if there is one'
complete -c holdfast -n "__fish_holdfast_using_subcommand config; and __fish_seen_subcommand_from help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and not __fish_seen_subcommand_from attach detach prepare help" -l kubelet-dir -d 'Where the two files for kubelet go' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and not __fish_seen_subcommand_from attach detach prepare help" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and not __fish_seen_subcommand_from attach detach prepare help" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and not __fish_seen_subcommand_from attach detach prepare help" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and not __fish_seen_subcommand_from attach detach prepare help" -f -a "attach" -d 'Point kubelet at the agent, and restart it. Refuses unless the agent is ready'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and not __fish_seen_subcommand_from attach detach prepare help" -f -a "detach" -d 'Point kubelet back at the API server, and restart it and the containers that dial the agent'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and not __fish_seen_subcommand_from attach detach prepare help" -f -a "prepare" -d 'Give kubelet a secret if this host cannot tell it from a pod. Its unit runs this at each start'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and not __fish_seen_subcommand_from attach detach prepare help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from attach" -l kubelet-dir -d 'Where the two files for kubelet go' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from attach" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from attach" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from attach" -l wait -d 'Wait until the agent is ready, however long that takes'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from attach" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from detach" -l kubelet-dir -d 'Where the two files for kubelet go' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from detach" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from detach" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from detach" -l force -d 'Even if the node is offline, or such a container would not start again'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from detach" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from prepare" -l kubelet-dir -d 'Where the two files for kubelet go' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from prepare" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from prepare" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from prepare" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from help" -f -a "attach" -d 'Point kubelet at the agent, and restart it. Refuses unless the agent is ready'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from help" -f -a "detach" -d 'Point kubelet back at the API server, and restart it and the containers that dial the agent'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from help" -f -a "prepare" -d 'Give kubelet a secret if this host cannot tell it from a pod. Its unit runs this at each start'
complete -c holdfast -n "__fish_holdfast_using_subcommand kubelet; and __fish_seen_subcommand_from help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c holdfast -n "__fish_holdfast_using_subcommand clock" -l config -d 'Any of these flags as `key = value` lines. FILE.d/*.conf is read after it' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand clock" -l root-dir -d 'Where the replica is kept; it must survive a reboot' -r -F
complete -c holdfast -n "__fish_holdfast_using_subcommand clock" -s h -l help -d 'Print help'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "status" -d 'Show the link, autonomy, the store and the certificate on one screen'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "check" -d 'Say whether this node could reboot offline now; exit with 1, naming each obstacle, if not'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "pods" -d 'List this node\'s pods as they are now, and say why any is not running'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "logs" -d 'Print a container\'s log'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "restart" -d 'Restart a pod\'s containers, and wait until they run'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "events" -d 'List this node\'s events'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "kubeconfig" -d 'Print a kubeconfig with which kubectl and k9s show this node\'s pods, logs and events'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "report" -d 'Write an archive for support, with no Secret, token or key in it'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "cache" -d 'List what is stored, or print stored objects. Also works while the agent is stopped'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "config" -d 'Test config files before they are rolled out'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "kubelet" -d 'Move kubelet behind the agent, or back'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "clock" -d 'Step the clock forward, never back, to when this node was last online. For use at boot'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and not __fish_seen_subcommand_from status check pods logs restart events kubeconfig report cache config kubelet clock help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and __fish_seen_subcommand_from config" -f -a "check" -d 'Name every mistake in the config files, and exit with 2 if there is one'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and __fish_seen_subcommand_from kubelet" -f -a "attach" -d 'Point kubelet at the agent, and restart it. Refuses unless the agent is ready'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and __fish_seen_subcommand_from kubelet" -f -a "detach" -d 'Point kubelet back at the API server, and restart it and the containers that dial the agent'
complete -c holdfast -n "__fish_holdfast_using_subcommand help; and __fish_seen_subcommand_from kubelet" -f -a "prepare" -d 'Give kubelet a secret if this host cannot tell it from a pod. Its unit runs this at each start'
complete -c holdfast -n '__fish_holdfast_using_subcommand logs restart' -f -a '(holdfast pods -o name 2>/dev/null | string replace pod/ "")'
